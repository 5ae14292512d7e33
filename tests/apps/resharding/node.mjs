// Keeps ioredis's and node-redis's cluster clients and BullMQ busy until standard input ends, and
// fails on any error. It prints "ready" once every kind of work has gone round.
import { Queue, Worker } from 'bullmq';
import { Cluster } from 'ioredis';
import { createCluster } from 'redis';
import { check, done, eq, fail, host, patience, port, sleep, until } from '../common.mjs';

const keyCount = 40;
const queueCount = 6;
let isStopped = false;
process.stdin.on('end', () => { isStopped = true; }).resume();

const watched = (name, thing) => thing.on('error', (error) => fail(name, error));
const connectIoredis = () => watched('ioredis', new Cluster([{ host, port }], {
  slotsRefreshTimeout: patience,
  redisOptions: { connectTimeout: patience, maxRetriesPerRequest: null },
}));
const connectNodeRedis = () => watched('node-redis', createCluster({
  rootNodes: [{ socket: { host, port } }],
  defaults: { socket: { connectTimeout: patience } },
  commandOptions: { timeout: patience },
})).connect();

const firstLaps = [];
const runs = [];

// Each step returns how often it has run on its key, so a lost or doubled write shows.
function repeat(name, keys, step) {
  let endLap;
  firstLaps.push(new Promise((resolve) => { endLap = resolve; }));
  runs.push(check(name, async () => {
    for (let lap = 1; !isStopped; lap++) {
      for (let number = 0; number < keys; number++) {
        eq(await step(`${name}:${number}`, lap, number), lap);
        await sleep(5);
      }
      endLap();
    }
  }).finally(endLap));
}

const io = connectIoredis();
io.defineCommand('countField', { numberOfKeys: 1, lua: "return redis.call('HINCRBY', KEYS[1], 'n', 1)" });
repeat('ioredis-count', keyCount, (key) => io.incr(key));
repeat('ioredis-script', keyCount, (key) => io.countField(key));
repeat('ioredis-transaction', keyCount, async (key, lap) => {
  const [[error, length]] = await io.multi().rpush(key, lap).expire(key, 3600).exec();
  return error ?? length;
});
const ioBlocking = connectIoredis();
repeat('ioredis-blocking', keyCount, async (key, lap) => {
  const [[, element]] = await Promise.all([ioBlocking.blpop(key, 0), sleep(10).then(() => io.rpush(key, lap))]);
  return Number(element);
});

const node = await connectNodeRedis();
repeat('node-redis-count', keyCount, (key) => node.incr(key));
repeat('node-redis-stream', keyCount, async (key, lap) => {
  await node.xAdd(key, '*', { lap: String(lap) });
  return node.xLen(key);
});

// A message may be lost while its subscriber changes nodes, but the subscription must last.
const subscriber = await connectNodeRedis();
const channels = Array.from({ length: 8 }, (_, number) => `news:${number}`);
const heard = new Set();
for (const channel of channels) await subscriber.sSubscribe(channel, () => heard.add(channel));

const queues = [];
for (let number = 0; number < queueCount; number++) {
  const name = `{jobs-${number}}`;
  const jobs = { queue: watched(name, new Queue(name, { connection: io })), added: 0, done: [] };
  watched(name, new Worker(name, async (job) => { jobs.done.push(job.data); }, { connection: connectIoredis() }));
  queues.push(jobs);
}
repeat('bullmq', queueCount, async (_, lap, number) => {
  const job = await queues[number].queue.add('job', lap, { removeOnComplete: true });
  queues[number].added++;
  await sleep(20);
  return Number(job.id);
});

await Promise.all(firstLaps);
console.log('ready');
await Promise.all(runs);
await check('every job has run once', async () => {
  for (const jobs of queues) {
    await until(() => jobs.done.length >= jobs.added, 'the last job');
    eq(jobs.done, Array.from({ length: jobs.added }, (_, index) => index + 1));
  }
});
await check('shard channels are still heard', () => until(async () => {
  for (const channel of channels) await node.sPublish(channel, 'hello');
  return heard.size === channels.length;
}, 'a message on every channel'));
done();
