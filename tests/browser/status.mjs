// Watches the status page of a server that is under load, in Chromium.
//
// Usage: status.mjs CHROMIUM URL [SCREENSHOT SECONDS]

import assert from 'node:assert/strict';
import { chromium } from 'playwright-core';

const [executablePath, url, screenshot, seconds] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath });
try {
  const page = await browser.newPage({ viewport: { width: 1280, height: 760 } });
  const [problems, requests] = [[], new Set()];
  page.setDefaultTimeout(60_000);
  page.on('pageerror', (error) => problems.push(error.message));
  page.on('console', (message) => message.type() === 'error' && problems.push(message.text()));
  page.on('request', (request) => requests.add(request.url()));
  await page.goto(url);

  await page.locator('#hot-verdict p', { hasText: '% of rows were found in memory' }).waitFor();
  await page.locator('#disk-verdict p', { hasText: 'cold commands took under' }).waitFor();
  for (const legend of [/^Hits \d/, /^Hot p99 \d/, /^Cold p99 \d/, /^Hot tier \d/, /^Data \d/, /^Stalled \d/]) {
    await page.locator('li', { hasText: legend }).waitFor();
  }
  const line = page.getByRole('img', { name: 'Hit rate' }).locator('path');
  const before = await line.getAttribute('d');
  while ((await line.getAttribute('d')) === before) await page.waitForTimeout(100);

  assert.equal(await page.getByRole('img', { name: 'What memory would buy' }).locator('circle').count(), 8);
  await page.locator('#shards td', { hasText: /^16,?384$/ }).waitFor();

  if (screenshot) {
    await page.waitForTimeout(1000 * Number(seconds));
    await page.screenshot({ path: screenshot, fullPage: true });
  }
  await page.setViewportSize({ width: 360, height: 700 });
  assert.equal(await page.evaluate('document.documentElement.scrollWidth'), 360);
  assert.doesNotMatch(await page.locator('body').innerText(), /secret|NaN|undefined|Infinity/);
  assert.deepEqual([...requests].sort(), [url, `${url}metrics`]);
  assert.deepEqual(problems, []);

  const full = (await (await page.request.get(`${url}metrics`)).text()).replace('disk_full 0', 'disk_full 1');
  await page.route('**/metrics', (route) => route.fulfill({ status: 503, body: 'loading\n' }));
  await page.getByText('The server gives no figures: loading').waitFor();
  await page.route('**/metrics', (route) => route.fulfill({ body: full }));
  await page.locator('#disk-verdict.bad', { hasText: 'It is full' }).waitFor();

  assert.ok(await page.locator('#link-verdict').isHidden());
  const link = 'thermocline_primary_link_up 0\nthermocline_primary_link_error_info{error="a \\"<b>\\" c"} 1\n';
  await page.route('**/metrics', (route) => route.fulfill({ body: full + link }));
  await page.locator('#link-verdict.bad', { hasText: 'Last error: a "<b>" c' }).waitFor();

  assert.ok(await page.locator('#archive-verdict').isHidden());
  const lag = 'thermocline_archive_lag_seconds 1.5\n';
  await page.route('**/metrics', (route) => route.fulfill({ body: full + lag }));
  await page.locator('#archive-verdict.good', { hasText: 'It is 2 s behind.' }).waitFor();
  const failure = 'thermocline_archive_error_info{error="no <b>"} 1\n';
  await page.route('**/metrics', (route) => route.fulfill({ body: full + lag + failure }));
  await page.locator('#archive-verdict.bad', { hasText: 'Last error: no <b>' }).waitFor();

  // A full tier of 128mb that finds half of all rows, with two curves.
  let lookups = 1e9;
  for (const [curve, advice] of [
    [[0.25, 0.5, 0.75, 0.93, 0.99, 1, 1, 1], 'Set maxmemory 256mb to find about 93%.'],
    [[0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.51], 'Eight times the memory would find 51%.'],
  ]) {
    await page.route('**/metrics', (route) => {
      lookups += 1e9;
      const samples = [0.5, 1, 1.5, 2, 3, 4, 6, 8].map((it, at) => `estimated_hit_ratio{factor="${it}"} ${curve[at]}`);
      samples.push(`hot_hits_total ${lookups}`, `hot_misses_total ${lookups}`, `memory_max_bytes ${2 ** 27}`);
      samples.push('memory_hot_bytes 9e7', 'memory_hot_max_bytes 9e7');
      return route.fulfill({ body: full + samples.map((it) => `thermocline_${it}\n`).join('') });
    });
    await page.locator('#hot-verdict', { hasText: advice }).waitFor();
  }
} finally {
  await browser.close();
}
