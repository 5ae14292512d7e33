// Shared by the js_*.mjs scripts.
//
// The machine may stall at any moment. So no check puts an upper bound on time, and a short deadline
// is relied on only to pass.
import { setTimeout as sleep } from 'node:timers/promises';

if (process.argv.length !== 3 || !/^\d+$/.test(process.argv[2])) {
  console.error(`usage: ${process.argv[1]} PORT`);
  process.exit(1);
}
export { sleep };
export { deepStrictEqual as eq, ok, rejects } from 'node:assert';
export const host = '127.0.0.1';
export const port = Number(process.argv[2]);
// Milliseconds to wait for something that should happen. It only turns a hang into a failure.
export const patience = 60_000;
const scriptMsMax = 300_000;

let failures = 0;
export function fail(name, error) {
  failures++;
  console.log(`FAIL ${name}: ${String(error?.message ?? error).replace(/\s+/g, ' ').slice(0, 400)}`);
}
process.on('uncaughtException', (error) => { fail('uncaught', error); done(); });
setTimeout(() => { fail('script', 'timed out'); done(); }, scriptMsMax);

// Runs one check. A failure is recorded and the next check still runs.
export async function check(name, body) {
  try {
    await body();
    console.log(`ok ${name}`);
  } catch (error) {
    fail(name, error);
  }
}

export async function until(condition, what) {
  for (const end = Date.now() + patience; Date.now() < end; await sleep(25)) {
    if (await condition()) return;
  }
  throw new Error(`timed out waiting for ${what}`);
}

export function done() {
  process.exit(failures ? 1 : 0);
}
