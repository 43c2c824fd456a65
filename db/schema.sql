-- The tables as in version 1. schema.cc adds a column to _fuzzed and _pinned for each later figure, and results.sql.
-- The views are the public schema (docs/database.md). Tables start with _ and are ours.

CREATE TABLE _run (
  number INTEGER PRIMARY KEY,  -- Local to this file.
  id TEXT NOT NULL UNIQUE,     -- Random, so that databases merge.
  command TEXT NOT NULL,
  started REAL NOT NULL,       -- Unix time.
  updated REAL NOT NULL,       -- A live run renews it every second.
  status TEXT NOT NULL,
  seed INTEGER,
  jobs INTEGER NOT NULL,
  host TEXT NOT NULL,
  process TEXT NOT NULL,       -- Tells on that host whether the supervisor still lives.
  machine TEXT NOT NULL,
  version TEXT NOT NULL        -- Of attnfuzz.
);

-- One kernel in one run, with its totals.
CREATE TABLE _entry (
  id INTEGER PRIMARY KEY,
  run INTEGER NOT NULL REFERENCES _run,
  kernel TEXT NOT NULL,
  commit_id TEXT NOT NULL,
  repo TEXT NOT NULL,
  subject TEXT NOT NULL,
  device TEXT NOT NULL,
  threads INTEGER NOT NULL,
  allow TEXT NOT NULL,
  versions TEXT NOT NULL,      -- JSON, as are the next two.
  settings TEXT NOT NULL,
  covered TEXT NOT NULL DEFAULT '{}',
  skipped INTEGER NOT NULL DEFAULT 0,
  UNIQUE (run, kernel)
);

CREATE TABLE _total (
  entry INTEGER NOT NULL REFERENCES _entry,
  verdict INTEGER NOT NULL,
  count INTEGER NOT NULL,
  max_ratio REAL NOT NULL,
  PRIMARY KEY (entry, verdict)
) WITHOUT ROWID;

CREATE TABLE _verdict (id INTEGER PRIMARY KEY, name TEXT NOT NULL);

-- Members of case lines, such as "mask":"bool", stored once.
CREATE TABLE _term (id INTEGER PRIMARY KEY, text TEXT NOT NULL UNIQUE);

-- A night adds a hundred million rows here, so it is append-only and has no index.
CREATE TABLE _fuzzed (
  key INTEGER PRIMARY KEY,     -- _run.number << 40 | the sequence number.
  entry INTEGER NOT NULL,
  case_id INTEGER NOT NULL,
  dtype INTEGER, batch INTEGER, q_heads INTEGER, kv_heads INTEGER, q_len INTEGER, kv_len INTEGER, head_dim INTEGER,
  causal INTEGER, scale REAL, seed INTEGER,
  terms TEXT,                  -- The case's other fields: ids in _term, separated by commas.
  lists TEXT,                  -- The text that follows theirs in the case's line, such as lists and reals.
  verdict INTEGER NOT NULL, ratio REAL, rms REAL, bias REAL, max_error REAL, lse_error REAL,
  output_hash INTEGER, ns INTEGER, sampled INTEGER
);

-- A run's results have the sequence numbers from 0 up to the sum of its totals. These are the ones that never reached
-- this file, and so the only ones that a merge may add. Pruning leaves no gap.
CREATE TABLE _gap (
  run INTEGER NOT NULL REFERENCES _run,
  first INTEGER NOT NULL,
  past INTEGER NOT NULL,       -- One more than the last.
  PRIMARY KEY (run, first)
) WITHOUT ROWID;

-- Cases that were replayed or judged.
CREATE TABLE _case (
  id INTEGER PRIMARY KEY,
  line TEXT NOT NULL,          -- For a recording, only its shape and options.
  dtype INTEGER, batch INTEGER, q_heads INTEGER, kv_heads INTEGER, q_len INTEGER, kv_len INTEGER, head_dim INTEGER,
  causal INTEGER, scale REAL, seed INTEGER
);

CREATE TABLE _pinned (
  entry INTEGER NOT NULL REFERENCES _entry,
  sequence INTEGER NOT NULL,
  case_id INTEGER NOT NULL REFERENCES _case,
  file TEXT,                   -- The recording that was judged.
  verdict INTEGER NOT NULL, ratio REAL, rms REAL, bias REAL, max_error REAL, lse_error REAL,
  output_hash INTEGER, ns INTEGER, sampled INTEGER,
  PRIMARY KEY (entry, sequence)
) WITHOUT ROWID;

-- The recordings that cases take their values from.
CREATE TABLE _recording (
  id TEXT PRIMARY KEY,         -- As in a case line.
  path TEXT NOT NULL,          -- Where it was last replayed from.
  data BLOB                    -- Its inputs as safetensors, for as long as a finding needs them.
);

CREATE TABLE _finding (
  id TEXT PRIMARY KEY,
  kernel TEXT NOT NULL,
  case_id INTEGER NOT NULL,
  body TEXT NOT NULL,          -- JSON: see db/finding.h.
  fixed_in INTEGER REFERENCES _run
);

CREATE TABLE _sighting (
  finding TEXT NOT NULL REFERENCES _finding,
  run INTEGER NOT NULL REFERENCES _run,
  count INTEGER NOT NULL,
  PRIMARY KEY (finding, run)
) WITHOUT ROWID;

CREATE INDEX _sighting_by_run ON _sighting (run);

-- The cases that taught the search something, from which the next run goes on.
CREATE TABLE _corpus (
  id INTEGER PRIMARY KEY,
  kernel TEXT NOT NULL,
  line TEXT NOT NULL,
  UNIQUE (kernel, line)
);

-- One repetition of `bench`.
CREATE TABLE _timing (
  entry INTEGER NOT NULL REFERENCES _entry,
  case_id INTEGER NOT NULL REFERENCES _case,
  repetition INTEGER NOT NULL,
  calls INTEGER NOT NULL,
  ns REAL NOT NULL,              -- Of one call.
  calibration_ns REAL NOT NULL,  -- Of a fixed load, run next to this repetition.
  PRIMARY KEY (entry, case_id, repetition)
) WITHOUT ROWID;

-- The results that `drift --accept` last marked as good.
CREATE TABLE _accepted (
  kernel TEXT NOT NULL,
  entry INTEGER NOT NULL REFERENCES _entry,
  time REAL NOT NULL DEFAULT ((julianday('now') - 2440587.5) * 86400),
  PRIMARY KEY (kernel, entry)
) WITHOUT ROWID;

-- Marks that a later one replaced, so that a merge does not bring them back.
CREATE TABLE _unaccepted (entry INTEGER PRIMARY KEY REFERENCES _entry, time REAL NOT NULL);

CREATE TRIGGER _unaccept AFTER DELETE ON _accepted BEGIN
  REPLACE INTO _unaccepted VALUES (old.entry, old.time);
END;

CREATE VIEW timings AS
SELECT r.id AS run, e.kernel, e.commit_id, r.machine, e.device, e.threads, printf('%016x', t.case_id) AS case_id,
       c.line AS case_line, t.repetition, t.calls, t.ns, t.calibration_ns
FROM _timing t JOIN _entry e ON e.id = t.entry JOIN _run r ON r.number = e.run JOIN _case c ON c.id = t.case_id;

CREATE VIEW runs AS
SELECT r.id AS run, r.command, datetime(r.started, 'unixepoch') AS started, round(r.updated - r.started, 3) AS seconds,
       CASE WHEN r.status = 'running' AND r.updated < strftime('%s', 'now') - 60 THEN 'interrupted' ELSE r.status END AS status,
       (SELECT group_concat(kernel, ', ') FROM _entry WHERE run = r.number) AS kernels,
       (SELECT coalesce(sum(count), 0) FROM _entry e JOIN _total t ON t.entry = e.id WHERE e.run = r.number) AS cases,
       (SELECT count(*) FROM _sighting WHERE run = r.number) AS findings,
       r.seed, r.jobs, r.host, r.machine, r.version
FROM _run r;

CREATE VIEW totals AS
SELECT r.id AS run, datetime(r.started, 'unixepoch') AS started, e.kernel, e.commit_id, e.subject,
       coalesce(sum(t.count), 0) AS cases,
       coalesce(sum(t.count * (t.verdict = 0)), 0) AS passed,
       coalesce(sum(t.count * (t.verdict = 1)), 0) AS undecided,
       coalesce(sum(t.count * (t.verdict = 2)), 0) AS refused,
       coalesce(sum(t.count * (t.verdict > 2)), 0) AS failed,
       e.skipped, max(t.max_ratio) AS max_ratio, e.device, e.threads, e.allow, e.versions, e.covered
FROM _entry e JOIN _run r ON r.number = e.run LEFT JOIN _total t ON t.entry = e.id
GROUP BY e.id;
