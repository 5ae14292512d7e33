// node-redis over RESP2 and RESP3: typed replies, transactions, scans, pools, pub/sub, client-side caching.
import { createClient, createClientPool, RESP_TYPES, WatchError } from 'redis';
import { check, done, eq, fail, host, ok, patience, port, rejects, until } from './common.mjs';

for (const RESP of [2, 3]) {
  const p = `resp${RESP}:`;
  const settings = { RESP, name: 'shop', socket: { host, port, connectTimeout: patience }, commandOptions: { timeout: patience } };
  const opened = [];
  const open = async (client) => {
    opened.push(client.on('error', (error) => fail('connection', error)));
    await client.connect();
    return client;
  };
  const connect = (options) => open(createClient({ ...settings, ...options }));
  const r = await connect();
  const step = (name, body) => check(`RESP${RESP} ${name}`, body);

  await step('typed replies', async () => {
    const blob = Buffer.from([0, 255, 13, 10]), options = { expiration: { type: 'EX', value: 600 }, condition: 'NX' };
    eq([await r.set(p + 'blob', blob, options), await r.set(p + 'blob', 'x', options)], ['OK', null]);
    eq(await r.withTypeMapping({ [RESP_TYPES.BLOB_STRING]: Buffer }).getDel(p + 'blob'), blob);
    eq(await r.get(p + 'blob'), null);
    await r.hSet(p + 'user', { name: 'Zoë', age: 30 });
    eq({ ...await r.hGetAll(p + 'user') }, { name: 'Zoë', age: '30' });
    await r.zAdd(p + 'top', [{ value: 'a', score: 19.99 }, { value: 'b', score: Infinity }]);
    eq(await r.zIncrBy(p + 'top', 0.5, 'c'), 0.5);
    eq(await r.zPopMin(p + 'top'), { value: 'c', score: 0.5 });
    eq(await r.zRangeWithScores(p + 'top', 0, -1), [{ value: 'a', score: 19.99 }, { value: 'b', score: Infinity }]);
  });
  await step('a hash field expires', async () => {
    await r.hSet(p + 'login', { user: 'ann', code: '1234' });
    eq(await r.hpExpire(p + 'login', ['code', 'missing'], 50), [1, -2]);
    await until(async () => await r.hLen(p + 'login') === 1, 'the field to expire');
    eq({ ...await r.hGetAll(p + 'login') }, { user: 'ann' });
  });
  await step('transactions', async () => {
    eq(await r.multi().incr(p + 'n').incr(p + 'n').get(p + 'n').exec(), [1, 2, '2']);
    await r.watch(p + 'n');
    await (await connect()).incr(p + 'n');
    await rejects(r.multi().set(p + 'n', 0).exec(), WatchError);
    eq(await r.get(p + 'n'), '3');
  });
  await step('scanIterator', async () => {
    const keys = Array.from({ length: 150 }, (_, i) => `${p}item:${i}`), found = [];
    await Promise.all(keys.map((key) => r.set(key, 1)));
    for await (const page of r.scanIterator({ MATCH: p + 'item:*', COUNT: 20 })) found.push(...page);
    eq(new Set(found), new Set(keys));
  });
  await step('a pool works around its blocked connection', async () => {
    const pool = await open(createClientPool(settings, { minimum: 2, acquireTimeout: patience }));
    eq(await Promise.all([pool.blPop(p + 'jobs', patience / 1000), pool.rPush(p + 'jobs', 'pack')]), [{ key: p + 'jobs', element: 'pack' }, 1]);
  });
  await step('plain and sharded channels', async () => {
    const sub = await connect(), got = [];
    await sub.subscribe(p + 'news', (message) => got.push(`plain ${message}`));
    await sub.sSubscribe(p + 'news', (message) => got.push(`sharded ${message}`));
    eq([await r.publish(p + 'news', 'one'), await r.sPublish(p + 'news', 'two')], [1, 1]);
    await until(() => got.length >= 2, 'both messages');
    eq(got, ['plain one', 'sharded two']);
  });
  if (RESP === 3) {
    await step('client-side cache', async () => {
      const reader = await connect({ clientSideCache: { ttl: 0, maxEntries: 10 } });
      await r.set(p + 'price', 1);
      eq([await reader.get(p + 'price'), await reader.get(p + 'price')], ['1', '1']);
      ok(reader.clientSideCache.stats().hitCount === 1, 'the second read was not served locally');
      await r.incr(p + 'price');
      await until(async () => await reader.get(p + 'price') === '2', 'the invalidation');
    });
  }
  await step('close', () => Promise.all(opened.map((client) => client.close())));
}
done();
