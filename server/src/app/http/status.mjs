// The status page. It reads /metrics each second, and keeps the last few minutes in the browser.

const TICK_MS = 1000;
const HISTORY_MS = 300_000;
const VERDICT_MS = 60_000;
const GOOD_HIT_RATE = 0.9;
const MAXMEMORY_MIN = 64 * 2 ** 20;

/** @typedef {{ at: number, values: Map<string, number> }} Reading */
/** @typedef {(now: Reading, before: Reading) => number} Figure NaN where there is none. */
/** @typedef {[name: string, colour: string, figure: Figure]} Series */

/** @type {Reading[]} */
let readings = [];

/** @type {(reading: Reading, name: string) => number} */
const get = (reading, name) => reading.values.get(name) ?? 0;

/** @type {(name: string) => Figure} */
const level = (name) => (now) => get(now, name);

/** @type {(name: string) => Figure} */
const growth = (name) => (now, before) => get(now, name) - get(before, name);

/** @type {(name: string) => Figure} */
const rate = (name) => (now, before) => (growth(name)(now, before) * 1000) / (now.at - before.at);

/** @type {Figure} */
function hitRate(now, before) {
  const hits = growth('hot_hits_total')(now, before);
  return hits / (hits + growth('hot_misses_total')(now, before));
}

/** @type {Figure} */
const stalledShare = (now, before) => Math.min(1, rate('write_stall_seconds_total')(now, before));

/**
 * Interpolates within a bucket of the histogram, as Prometheus does.
 * @type {(tier: string, share: number) => Figure}
 */
const latency = (tier, share) => (now, before) => {
  const wanted = share * growth(`latency_seconds_count{tier="${tier}"}`)(now, before);
  const prefix = `latency_seconds_bucket{tier="${tier}",le="`;
  let [low, below] = [0, 0];
  for (const name of [...now.values.keys()].filter((it) => it.startsWith(prefix))) {
    const [high, count] = [parseFloat(name.slice(prefix.length)) || low, growth(name)(now, before)];
    if (count >= wanted) return low + ((high - low) * (wanted - below)) / (count - below);
    [low, below] = [high, count];
  }
  return NaN;
};

/** @type {(names: string[], step: number, value: number) => string} */
function scaled(names, step, value) {
  const power = Math.max(0, Math.floor(Math.log(value * 1.001) / Math.log(step)));
  const unit = Math.min(power, names.length - 1);
  return `${Number((value / step ** unit).toPrecision(3))}${names[unit]}`;
}

/** @type {Record<string, (value: number) => string>} */
const { bytes, count, percent, time } = {
  bytes: (value) => scaled([' B', ' KB', ' MB', ' GB', ' TB'], 1024, value),
  count: (value) => scaled(['', 'k', 'M', 'G'], 1000, value),
  percent: (value) => `${Number((100 * value).toFixed(1))}%`,
  time: (value) => scaled([' ns', ' µs', ' ms', ' s'], 1000, value * 1e9),
};

const MEASURED_MEMORY = ['hot', 'block_cache', 'memtable', 'client'].map((it) => `memory_${it}_bytes`);

/**
 * @typedef {object} Chart
 * @property {string} title
 * @property {(now: Reading) => string} note
 * @property {(value: number) => string} format
 * @property {Series[]} series
 * @property {(now: Reading) => number} [top] The least that the axis reaches.
 * @property {boolean} [isStacked]
 * @property {boolean} [isLogarithmic]
 */

/** @type {Chart[]} */
const CHARTS = [
  {
    title: 'Hit rate',
    note: () => 'Rows found in memory, of all that were looked up',
    format: percent,
    top: () => 1,
    series: [['Hits', 'hot', hitRate]],
  },
  {
    title: 'Hot and cold latency',
    note: () => 'Time to run a command, without network and fsync',
    format: time,
    isLogarithmic: true,
    series: [
      ['Hot median', 'hot', latency('hot', 0.5)],
      ['Hot p99', 'warm', latency('hot', 0.99)],
      ['Cold median', 'cold', latency('cold', 0.5)],
      ['Cold p99', 'cool', latency('cold', 0.99)],
    ],
  },
  {
    title: 'Where the memory goes',
    note: (now) => `${bytes(get(now, 'memory_resident_bytes'))} of ${bytes(get(now, 'memory_max_bytes'))}`,
    format: bytes,
    top: (now) => get(now, 'memory_max_bytes'),
    isStacked: true,
    series: [
      ['Hot tier', 'hot', (now) => get(now, 'memory_hot_bytes') - get(now, 'memory_dirty_bytes')],
      ['Unsaved rows', 'warm', level('memory_dirty_bytes')],
      ['Block cache', 'cold', level('memory_block_cache_bytes')],
      ['Memtables', 'cool', level('memory_memtable_bytes')],
      ['Clients', 'other', level('memory_client_bytes')],
      [
        'Other',
        'rest',
        (now) => MEASURED_MEMORY.reduce((rest, it) => rest - get(now, it), get(now, 'memory_resident_bytes')),
      ],
    ],
  },
  {
    title: 'Commands',
    note: () => 'Each second, by whether they needed the cold tier',
    format: count,
    isStacked: true,
    series: [
      ['Hot', 'hot', rate('latency_seconds_count{tier="hot"}')],
      ['Cold', 'cold', rate('latency_seconds_count{tier="cold"}')],
    ],
  },
  {
    title: 'Disk use',
    note: (now) => `The data may grow to ${bytes(get(now, 'disk_data_max_bytes'))}`,
    format: bytes,
    isStacked: true,
    series: [
      ['Data', 'cold', level('disk_data_bytes')],
      ['Journal', 'cool', level('disk_journal_bytes')],
    ],
  },
  {
    title: 'Write stalls',
    note: () => 'Share of the time that writers waited',
    format: percent,
    top: () => 1,
    series: [['Stalled', 'bad', stalledShare]],
  },
];

/** @type {(parent: Element, name: string, attributes: Record<string, string | number>) => Element} */
function draw(parent, name, attributes) {
  const element = document.createElementNS('http://www.w3.org/2000/svg', name);
  Object.entries(attributes).forEach(([key, value]) => element.setAttribute(key, String(value)));
  return parent.appendChild(element);
}

/**
 * The values of the grid's lines, from the bottom up.
 * @type {(chart: Chart, values: number[], now: Reading) => number[]}
 */
function gridOf(chart, values, now) {
  if (chart.isLogarithmic) {
    const low = Math.floor(Math.log10(Math.min(1e-6, ...values)));
    const high = Math.ceil(Math.log10(Math.max(1e-3, ...values)));
    return Array.from({ length: high - low + 1 }, (_, index) => 10 ** (low + index));
  }
  const most = Math.max(...values, 1);
  const step = chart.format === bytes ? 2 ** Math.floor(Math.log2(most) - 1) : 10 ** Math.floor(Math.log10(most));
  const least = chart.top?.(now) ?? 0;
  const top = most <= least ? least : Math.ceil(most / step) * step;
  return [0, top / 2, top];
}

/** The edges of a chart's plot. */
const PLOT = { left: 52, right: 368, top: 8, bottom: 130 };

/** @type {(svg: Element, y: number, label: string) => void} */
function drawRule(svg, y, label) {
  draw(svg, 'line', { x1: PLOT.left, x2: PLOT.right, y1: y, y2: y });
  draw(svg, 'text', { x: PLOT.left - 5, y: y + 4, 'text-anchor': 'end' }).textContent = label;
}

/** @type {(chart: Chart, card: Element) => void} */
function drawChart(chart, card) {
  const { left, right, top, bottom } = PLOT;
  const [now, points] = [readings[readings.length - 1], readings.slice(1)];
  const figures = chart.series.map(([, , figure]) => points.map((it, index) => Math.max(0, figure(it, readings[index]))));
  const heights = figures.map((own, layer) =>
    chart.isStacked ? own.map((_, at) => figures.slice(0, layer + 1).reduce((sum, it) => sum + it[at], 0)) : own,
  );
  const grid = gridOf(chart, heights.flat().filter((it) => it > 0), now);
  const scale = chart.isLogarithmic ? Math.log10 : Number;
  const [low, high] = [scale(grid[0]), scale(grid[grid.length - 1])];
  const span = Math.max(30_000, now.at - points[0].at);
  const x = (/** @type {number} */ at) => right - ((right - left) * (now.at - at)) / span;
  const y = (/** @type {number} */ value) => bottom - ((bottom - top) * (scale(value) - low)) / (high - low);

  const [, note, svg, legend] = card.children;
  note.textContent = chart.note(now);
  svg.replaceChildren();
  grid.forEach((value) => drawRule(svg, y(value), chart.format(value)));
  draw(svg, 'text', { x: left, y: 146 }).textContent = `${Math.round(span / 1000)} s ago`;
  draw(svg, 'text', { x: right, y: 146, 'text-anchor': 'end' }).textContent = 'now';
  legend.replaceChildren();
  // From the top down, so that each area of a stack covers the one above it.
  for (const [layer, [name, colour]] of [...chart.series.entries()].reverse()) {
    const line = heights[layer].map((value, at) => {
      const move = Number.isFinite(heights[layer][at - 1]) ? 'L' : 'M';
      return Number.isFinite(value) ? `${move}${x(points[at].at)},${y(value)}h0` : '';
    });
    const [d, paint] = [line.join(''), `var(--${colour})`];
    /** @type {Record<string, string | number>} */
    const look = chart.isStacked
      ? { d: `${d}V${bottom}H${x(points[0].at)}Z`, fill: paint }
      : { d, fill: 'none', stroke: paint, 'stroke-width': 2, 'stroke-linecap': 'round', 'stroke-linejoin': 'round' };
    draw(svg, 'path', look);
    const [item, latest] = [document.createElement('li'), figures[layer][points.length - 1]];
    item.style.setProperty('--colour', paint);
    item.textContent = `${name} ${Number.isFinite(latest) ? chart.format(latest) : '–'}`;
    legend.prepend(item);
  }
}

/** @typedef {{ factor: number, size: number, hits: number }} Estimate */

/**
 * The hit-rate curve, from the smallest `maxmemory` up. It is empty before the first lookup.
 * @type {(now: Reading) => Estimate[]}
 */
const curveOf = (now) =>
  [...now.values].flatMap(([name, hits]) => {
    const factor = Number(/^estimated_hit_ratio\{factor="(.+)"\}$/.exec(name)?.[1]);
    return factor ? [{ factor, size: factor * get(now, 'memory_max_bytes'), hits }] : [];
  });

/** @type {(now: Reading, card: Element) => void} */
function drawCurve(now, card) {
  const [{ left, right, top, bottom }, [, note, svg], curve] = [PLOT, card.children, curveOf(now)];
  const x = (/** @type {number} */ factor) => left + ((right - left - 24) * Math.log2(2 * factor)) / 4;
  const y = (/** @type {number} */ hits) => bottom - (bottom - top) * hits;
  note.textContent = 'The hit rate that recent traffic would get with another maxmemory';
  svg.replaceChildren();
  [0, 0.5, 1].forEach((hits) => drawRule(svg, y(hits), percent(hits)));
  const points = curve.map((it) => `${x(it.factor)},${y(it.hits)}`).join(' ');
  draw(svg, 'polyline', { points, fill: 'none', stroke: 'var(--cold)', 'stroke-width': 2 });
  for (const { factor, size, hits } of curve) {
    const [fill, r] = factor === 1 ? ['var(--hot)', 5] : ['var(--cold)', 3];
    const dot = draw(svg, 'circle', { cx: x(factor), cy: y(hits), r, fill });
    draw(dot, 'title', {}).textContent = `${percent(hits)} with ${bytes(size)}`;
    if (!Number.isInteger(Math.log2(factor))) continue;
    const label = draw(svg, 'text', { x: x(factor), y: 146, 'text-anchor': 'middle' });
    label.textContent = factor === 1 ? `${bytes(size)} now` : bytes(size);
  }
}

/** @typedef {[mood: '' | 'good' | 'bad', answer: string, reason: string]} Verdict */

/** @type {(now: Reading, before: Reading) => Verdict} */
function judgeHotTier(now, before) {
  const hits = hitRate(now, before);
  if (Number.isNaN(hits)) return ['', 'No traffic', 'No row has been looked up lately.'];
  const found = `${percent(hits)} of rows were found in memory.`;
  if (get(now, 'preloading')) return ['', 'It is warming up', `${found} The working set is being read from the disk.`];
  const curve = curveOf(now);
  const [present, best] = [curve.find((it) => it.factor === 1)?.hits ?? hits, curve.at(-1)?.hits ?? hits];
  const setting = (/** @type {Estimate} */ it) => `maxmemory ${Math.ceil(it.size / 2 ** 20)}mb`;
  if (hits >= GOOD_HIT_RATE) {
    const half = curve.find((it) => it.factor < 1 && it.size >= MAXMEMORY_MIN && it.hits >= present - 0.01);
    return ['good', 'Yes', half ? `${found} So far, ${setting(half)} would do as well.` : found];
  }
  if (get(now, 'memory_hot_bytes') < 0.8 * get(now, 'memory_hot_max_bytes')) {
    return ['good', 'Yes, so far', `${found} The tier still has room, so the others were first uses.`];
  }
  // The smallest size that is good, or else nearly as good as the largest.
  const enough = curve.find((it) => it.hits >= Math.min(GOOD_HIT_RATE, best - 0.02));
  if (enough && enough.factor > 1) {
    return ['bad', 'No', `${found} Set ${setting(enough)} to find about ${Math.round(100 * enough.hits)}%.`];
  }
  if (present >= GOOD_HIT_RATE) return ['good', 'Yes, by now', `${found} Lately it has found ${percent(present)}.`];
  return ['', 'More would not help', `${found} Eight times the memory would find ${percent(best)}.`];
}

/** @type {(now: Reading, before: Reading) => Verdict} */
function judgeDisk(now, before) {
  const fill = get(now, 'disk_data_bytes') / get(now, 'disk_data_max_bytes');
  const [stalled, slow] = [stalledShare(now, before), latency('cold', 0.99)(now, before)];
  const reads = slow > 0 ? ` 99% of cold commands took under ${time(slow)}.` : '';
  const rest = `${reads} The disk is ${percent(fill)} full.`;
  if (get(now, 'data_damaged')) return ['bad', 'The data is damaged', 'Writes are refused. The log names the file.'];
  if (get(now, 'disk_full')) return ['bad', 'It is full', 'Growing writes are refused. Delete keys, or add space.'];
  if (stalled > 0.05) return ['bad', 'No', `Writers waited for it ${percent(stalled)} of the time.${rest}`];
  return ['good', 'Yes', `Writers waited for it ${percent(stalled)} of the time.${rest}`];
}

/** @type {(now: Reading, metric: string) => string} */
function lastError(now, metric) {
  const prefix = `${metric}{error="`;
  const label = [...now.values.keys()].find((it) => it.startsWith(prefix));
  return label ? ` Last error: ${label.slice(prefix.length, -2).replace(/\\(.)/g, '$1')}` : '';
}

/** @type {(now: Reading) => Verdict} */
function judgeArchive(now) {
  const [lag, error] = [get(now, 'archive_lag_seconds'), lastError(now, 'archive_error_info')];
  const behind = lag > 0 ? `It is ${Math.ceil(lag)} s behind.` : 'It has every write.';
  if (error) return ['bad', 'It is failing', `${behind}${error}`];
  if (lag <= 10) return ['good', 'Yes', behind];
  return get(now, 'archive_base_copy_in_progress') ? ['', 'It is getting a base copy', behind] : ['bad', 'No', behind];
}

/** @type {(now: Reading) => Verdict} */
function judgeLink(now) {
  if (get(now, 'primary_link_up')) return ['good', 'Yes', 'The link is up.'];
  const error = lastError(now, 'primary_link_error_info');
  const data = get(now, 'primary_first_copy_pending') ? 'It has no data yet.' : 'Its data may be out of date.';
  if (get(now, 'primary_copy_in_progress')) return ['', 'It is receiving a copy', `${data}${error}`];
  return ['bad', 'No', `The link is down. ${data}${error}`];
}

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @type {(now: Reading) => void} */
function renderShards(now) {
  byId('shards').hidden = !now.values.has('cluster_member');
  const [, note, table] = byId('shards').children[0].children;
  const role = get(now, 'cluster_primary') ? 'a primary' : 'a replica';
  const etcd = get(now, 'cluster_etcd_up') ? '' : ' It is out of touch with etcd, so this may be out of date.';
  note.textContent = get(now, 'cluster_member') ? `This node is ${role}.${etcd}` : 'This node is in no cluster.';
  const prefix = 'cluster_shard_slots';
  const rows = [...now.values.keys()].filter((it) => it.startsWith(`${prefix}{`)).map((name) => {
    const of = (/** @type {string} */ figure) => get(now, `cluster_shard_${figure}${name.slice(prefix.length)}`);
    const [row, primary] = [document.createElement('tr'), name.match(/primary="(.*)"/)?.[1]];
    row.classList.toggle('bad', !of('up') || of('synced_replicas') < of('replicas'));
    const replicas = `${of('synced_replicas')} of ${of('replicas')}`;
    for (const cell of [primary, of('up') ? 'Up' : 'Down', of('slots'), of('importing_slots'), replicas]) {
      row.insertCell().textContent = String(cell);
    }
    return row;
  });
  table.children[1].replaceChildren(...rows);
}

function render() {
  const now = readings[readings.length - 1];
  const keys = [...now.values].filter(([name]) => name.startsWith('keys{')).reduce((sum, [, it]) => sum + it, 0);
  const minutes = Math.floor(get(now, 'uptime_seconds') / 60);
  const uptime = minutes < 120 ? `${minutes} min` : `${Math.floor(minutes / 60)} h`;
  byId('summary').textContent = `${count(keys)} keys · ${get(now, 'clients')} clients · up ${uptime}`;
  renderShards(now);
  if (readings.length < 2) return;
  const before = readings.find((it) => it !== now && now.at - it.at <= VERDICT_MS) ?? readings[readings.length - 2];
  byId('link-verdict').hidden = !now.values.has('primary_link_up');
  byId('archive-verdict').hidden = !now.values.has('archive_lag_seconds');
  const judges = {
    'hot-verdict': judgeHotTier,
    'disk-verdict': judgeDisk,
    'link-verdict': judgeLink,
    'archive-verdict': judgeArchive,
  };
  for (const [id, judge] of Object.entries(judges)) {
    const [mood, answer, reason] = judge(now, before);
    byId(id).className = `verdict ${mood}`;
    [byId(id).children[1].textContent, byId(id).children[2].textContent] = [answer, reason];
  }
  drawCurve(now, byId('charts').children[0]);
  CHARTS.forEach((chart, index) => drawChart(chart, byId('charts').children[index + 1]));
}

/** @type {() => Promise<Reading>} */
async function read() {
  const response = await fetch('metrics', { signal: AbortSignal.timeout(5000) });
  const text = await response.text();
  if (!response.ok) throw new Error(text.trim());
  const samples = [...text.matchAll(/^thermocline_(.+) (\S+)$/gm)];
  return { at: Date.now(), values: new Map(samples.map(([, name, value]) => [name, Number(value)])) };
}

/** @type {(reading: Reading) => void} */
function remember(reading) {
  const last = readings[readings.length - 1];
  // A restart, or CONFIG RESETSTAT, leaves nothing to compare with.
  const hasFallen = last && [...last.values].some(([name, it]) => name.endsWith('_total') && get(reading, name) < it);
  readings = [...(hasFallen ? [] : readings.filter((it) => reading.at - it.at <= HISTORY_MS)), reading];
}

for (const { title } of [{ title: 'What memory would buy' }, ...CHARTS]) {
  byId('charts').append(/** @type {HTMLTemplateElement} */ (byId('chart')).content.cloneNode(true));
  const [heading, , svg] = /** @type {Element} */ (byId('charts').lastElementChild).children;
  heading.textContent = title;
  svg.setAttribute('aria-label', title);
}
for (;;) {
  const reading = await read().catch((/** @type {Error} */ error) => error);
  const isStale = reading instanceof Error;
  document.body.classList.toggle('stale', isStale);
  byId('summary').classList.toggle('bad', isStale);
  if (isStale) {
    byId('summary').textContent = `The server gives no figures: ${reading.message}`;
  } else {
    remember(reading);
    render();
  }
  await new Promise((resume) => setTimeout(resume, TICK_MS));
}
