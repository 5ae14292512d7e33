// ioredis over RESP2 and RESP3: pipelines, transactions, scripts, scans, pub/sub, reconnection.
import Redis from 'ioredis';
import { check, done, eq, fail, host, ok, patience, port, rejects, until } from './common.mjs';

for (const protocol of [2, 3]) {
  const p = `resp${protocol}:`;
  const clients = [];
  const connect = (options) => {
    const client = new Redis({ host, port, protocol, connectionName: 'shop', connectTimeout: patience, ...options });
    clients.push(client.on('error', (error) => fail('connection', error)));
    return client;
  };
  const r = connect();
  const step = (name, body) => check(`RESP${protocol} ${name}`, body);

  await step('values', async () => {
    const blob = Buffer.from([0, 255, 13, 10]);
    await r.set(p + 'blob', blob, 'EX', 600);
    eq(await r.getBuffer(p + 'blob'), blob);
    await r.hset(p + 'user', { name: 'Zoë', age: 30 });
    eq(await r.hgetall(p + 'user'), { name: 'Zoë', age: '30' });
    await r.zadd(p + 'top', 1.5, 'a', 2, 'b');
    eq(await r.zrange(p + 'top', 0, -1, 'WITHSCORES'), ['a', '1.5', 'b', '2']);
  });
  await step('prices keep their shortest form', async () => {
    await r.zadd(p + 'price', 19.99, 'tea');
    eq(await r.zscore(p + 'price', 'tea'), '19.99');
  });
  await step('pipelines and transactions', async () => {
    const auto = connect({ enableAutoPipelining: true });
    const counts = Array.from({ length: 200 }, (_, i) => i + 1);
    eq(await Promise.all(counts.map(() => auto.incr(p + 'n'))), counts);
    const [first, second] = await r.multi().incr(p + 'n').lpush(p + 'n', 'x').exec();
    eq(first, [null, 201]);
    ok(/^WRONGTYPE/.test(second[0].message), second[0].message);
    await r.watch(p + 'n');
    await auto.incr(p + 'n');
    eq(await r.multi().set(p + 'n', 0).exec(), null);
  });
  await step('defineCommand survives SCRIPT FLUSH', async () => {
    r.defineCommand('spend', { numberOfKeys: 1, lua: `
      if tonumber(redis.call('GET', KEYS[1])) < tonumber(ARGV[1]) then return redis.error_reply('BROKE no funds') end
      return redis.call('DECRBY', KEYS[1], ARGV[1])` });
    await r.set(p + 'funds', 10);
    eq(await r.spend(p + 'funds', 4), 6);
    await r.script('FLUSH');
    eq(await r.spend(p + 'funds', 4), 2);
    await rejects(r.spend(p + 'funds', 4), { message: 'BROKE no funds' });
  });
  await step('scanStream', async () => {
    await r.pipeline(Array.from({ length: 150 }, (_, i) => ['set', `${p}item:${i}`, i])).exec();
    eq(new Set((await r.scanStream({ match: p + 'item:*', count: 20 }).toArray()).flat()).size, 150);
  });
  await step('resubscribes after its connection is killed', async () => {
    const sub = connect(), got = [];
    const id = await sub.client('ID');
    sub.on('message', (_, message) => got.push(message));
    await sub.subscribe(p + 'news');
    eq(await r.publish(p + 'news', 'one'), 1);
    await until(() => got.length === 1, 'the first message');
    eq(await r.client('KILL', 'ID', id), 1);
    await until(async () => await r.publish(p + 'news', 'two') === 1, 'the new subscription');
    await until(() => got.length === 2, 'the second message');
    eq(got, ['one', 'two']);
  });
  await step('expiry notifications', async () => {
    const setting = 'notify-keyspace-events', sub = connect(), got = [];
    const before = Object.values(await r.config('GET', setting)).at(-1) ?? '';
    await r.config('SET', setting, 'Ex');
    try {
      sub.on('message', (_, key) => got.push(key));
      await sub.subscribe('__keyevent@0__:expired');
      await r.set(p + 'session', 1, 'PX', 50);
      await until(() => got.includes(p + 'session'), 'the expired event');
    } finally {
      await r.config('SET', setting, before);
    }
  });
  await step('quit', () => Promise.all(clients.map((client) => client.quit())));
}
done();
