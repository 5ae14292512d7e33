// BullMQ with real workers: priorities, delays, retries, flows, rate limits, schedulers, stalled jobs.
import { FlowProducer, Queue, QueueEvents, Worker } from 'bullmq';
import { check, done, eq, fail, host, ok, patience, port, rejects, sleep, until } from './common.mjs';

const connection = { host, port, connectTimeout: patience };

// Each scenario gets a queue of its own name, and everything it opens is closed afterwards.
const scenario = (name, body) => check(name, async () => {
  const opened = [];
  const keep = (thing) => (opened.push(thing.on('error', (error) => fail(name, error))), thing);
  const queue = keep(new Queue(name, { connection }));
  await queue.waitUntilReady();
  const events = keep(new QueueEvents(name, { connection, lastEventId: '0' }));
  await events.waitUntilReady();
  try {
    await body({
      queue, keep,
      work: (processor, options) => keep(new Worker(name, processor, { connection, ...options })),
      result: (job) => job.waitUntilFinished(events, patience),
    });
  } finally {
    await Promise.all(opened.map((thing) => thing.close(true)));
  }
});

await scenario('priorities', async ({ queue, work, result }) => {
  const order = [];
  const jobs = await queue.addBulk([3, 1, 2].map((n) => ({ name: 'n', data: { n }, opts: { priority: n } })));
  work(async (job) => { order.push(job.data.n); await job.updateProgress(50); await job.log('half'); return { n: job.data.n }; });
  eq(await Promise.all(jobs.map(result)), [{ n: 3 }, { n: 1 }, { n: 2 }]);
  eq(order, [1, 2, 3]);
  eq((await queue.getJobLogs(jobs[0].id)).logs, ['half']);
  await until(async () => (await queue.getWorkers()).length === 1, 'the worker in CLIENT LIST');
  eq((await queue.clean(0, 10, 'completed')).length, 3);
});
await scenario('delayed', async ({ queue, work, result }) => {
  // This worker would stay blocked for longer than anyone waits, so a script's write has to wake it.
  await work(async () => Date.now(), { drainDelay: 3600 }).waitUntilReady();
  await sleep(100);
  const job = await queue.add('soon', {}, { delay: 500 });
  const waited = await result(job) - job.timestamp;
  ok(waited >= 500, `ran after ${waited} ms`);
  const options = { delay: 3_600_000, deduplication: { id: 'once' } };
  const later = await queue.add('later', {}, options);
  eq((await queue.add('later', {}, options)).id, later.id);
  eq(await later.getState(), 'delayed');
});
await scenario('retried', async ({ queue, work, result }) => {
  work(async (job) => { if (job.attemptsMade < job.data.failures) throw new Error('declined'); return job.attemptsMade; });
  const options = { attempts: 3, backoff: { type: 'exponential', delay: 50 } };
  eq(await result(await queue.add('flaky', { failures: 2 }, options)), 2);
  await rejects(result(await queue.add('hopeless', { failures: 9 }, options)), /declined/);
  eq((await queue.getFailed()).map((job) => [job.name, job.attemptsMade]), [['hopeless', 3]]);
});
await scenario('flows', async ({ keep, work, result }) => {
  const children = [1, 2, 3].map((n) => ({ name: 'part', queueName: 'flows', data: { n } }));
  const { job } = await keep(new FlowProducer({ connection })).add({ name: 'sum', queueName: 'flows', children });
  eq(await job.getState(), 'waiting-children');
  work(async (j) => j.name === 'part' ? j.data.n * 10 : Object.values(await j.getChildrenValues()).reduce((a, b) => a + b));
  eq(await result(job), 60);
});
await scenario('limited', async ({ queue, work, result }) => {
  const jobs = await queue.addBulk(Array.from({ length: 6 }, () => ({ name: 'call', data: {} })));
  const start = Date.now();
  work(async () => Date.now(), { concurrency: 6, limiter: { max: 2, duration: 300 } });
  const waited = Math.max(...await Promise.all(jobs.map(result))) - start;
  ok(waited >= 590, `three windows of 300 ms opened within ${waited} ms`);
});
await scenario('scheduler', async ({ queue, work }) => {
  let runs = 0;
  work(async () => { runs++; });
  await queue.upsertJobScheduler('tick', { every: 200 }, { opts: { removeOnComplete: 1 } });
  await until(() => runs >= 3, 'three runs');
  ok(await queue.removeJobScheduler('tick'));
});
await scenario('stalled', async ({ queue, work, result }) => {
  const job = await queue.add('orphan', {});
  const crashed = work(null, { lockDuration: 200, stalledInterval: 200 });
  eq((await crashed.getNextJob('token')).id, job.id);
  await crashed.close(true);
  work(async () => 'rescued', { stalledInterval: 200 });
  eq(await result(job), 'rescued');
  await queue.obliterate();
  eq(await queue.getJob(job.id), undefined);
});
done();
