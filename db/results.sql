-- The views that have grown since version 1. schema.cc puts the names of the later figures in place of the marks.

-- Both kinds of result in one shape, still in their stored encoding. The terms must keep their order: see case_row.cc.
CREATE VIEW _result AS
SELECT e.run, f.key & 1099511627775 AS sequence, f.entry, 'fuzzed' AS source, f.case_id,
       dtype, batch, q_heads, kv_heads, q_len, kv_len, head_dim, causal, scale, seed, NULL AS file,
       '{"dtype":"' || CASE dtype WHEN 0 THEN 'f32' WHEN 1 THEN 'f16' ELSE 'bf16' END
         || printf('","batch":%d,"q_heads":%d,"kv_heads":%d,"q_len":%d,"kv_len":%d,"head_dim":%d,"seed":%d',
                   batch, q_heads, kv_heads, q_len, kv_len, head_dim, seed)
         || CASE causal WHEN 0 THEN '' WHEN 1 THEN ',"causal":"top_left"' ELSE ',"causal":"bottom_right"' END
         || coalesce(',"scale":' || scale, '')
         || coalesce((SELECT ',' || group_concat(t.text) FROM json_each('[' || f.terms || ']') j CROSS JOIN _term t ON t.id = j.value), '')
         || coalesce(',' || lists, '') || '}' AS line,
       verdict, ratio, rms, bias, max_error, lse_error, output_hash, ns, sampled, @later, @of_gradients
FROM _entry e CROSS JOIN _fuzzed f ON f.key BETWEEN e.run << 40 AND (e.run + 1 << 40) - 1 AND f.entry = e.id
UNION ALL
SELECT e.run, p.sequence, p.entry, CASE WHEN p.file IS NULL THEN 'replayed' ELSE 'judged' END, p.case_id,
       dtype, batch, q_heads, kv_heads, q_len, kv_len, head_dim, causal, scale, seed, p.file, c.line,
       verdict, ratio, rms, bias, max_error, lse_error, output_hash, ns, sampled, @later, @of_gradients
FROM _entry e CROSS JOIN _pinned p ON p.entry = e.id JOIN _case c ON c.id = p.case_id;

-- Decoded.
CREATE VIEW _shown AS
SELECT r.id AS run, x.sequence, e.kernel, e.commit_id, printf('%016x', x.case_id) AS case_id,
       CASE x.dtype WHEN 0 THEN 'f32' WHEN 1 THEN 'f16' ELSE 'bf16' END AS dtype,
       x.batch, x.q_heads, x.kv_heads, x.q_len, x.kv_len, x.head_dim,
       CASE x.causal WHEN 0 THEN 'none' WHEN 1 THEN 'top_left' ELSE 'bottom_right' END AS causal,
       x.scale, x.seed, coalesce(json_extract(x.line, '$.form'), 'dense') AS form,
       v.name AS verdict, x.ratio, x.rms, x.bias, x.max_error, x.lse_error, x.ns,
       printf('%016x', x.output_hash) AS output_hash, x.sampled, x.source,
       CASE x.source WHEN 'replayed' THEN (SELECT path FROM _recording WHERE id = json_extract(x.line, '$.recording'))
                     ELSE x.file END AS file,
       x.line AS case_line, @later,
       coalesce(json_extract(x.line, '$.kv_dtype'), 'same') AS kv_dtype,
       CASE WHEN json_extract(x.line, '$.kv_dtype') IN ('e4m3', 'e5m2', 'i8')
            THEN coalesce(json_extract(x.line, '$.scales_per'), 'tensor')
            WHEN json_extract(x.line, '$.kv_dtype') IS NOT NULL THEN 'block' END AS scales_per,
       json_extract(x.line, '$.backward') IS NOT NULL AS backward, @of_gradients
FROM _run r CROSS JOIN _entry e ON e.run = r.number CROSS JOIN _result x ON x.entry = e.id
     JOIN _verdict v ON v.id = x.verdict;

CREATE VIEW results AS
SELECT run, sequence, kernel, commit_id, case_id, dtype, batch, q_heads, kv_heads, q_len, kv_len, head_dim, causal, scale,
       seed, form, verdict, ratio, rms, bias, max_error, lse_error, ns, output_hash, sampled, source, file, case_line,
       @later, kv_dtype, scales_per, backward
FROM _shown;

CREATE VIEW gradients AS @gradient_rows;

CREATE VIEW findings AS
SELECT f.id, f.kernel, json_extract(body, '$.kind') AS kind, json_extract(body, '$.corner') AS corner,
       CASE WHEN f.fixed_in IS NULL THEN 'open' ELSE 'fixed' END AS status,
       (SELECT sum(count) FROM _sighting WHERE finding = f.id) AS count,
       json_extract(body, '$.ratio') AS ratio, json_extract(body, '$.fits') AS fits,
       json_extract(body, '$.needs') AS needs, json_extract(body, '$.detail') AS detail,
       (SELECT r.id FROM _sighting s JOIN _run r ON r.number = s.run WHERE finding = f.id ORDER BY started LIMIT 1) AS first_run,
       (SELECT r.id FROM _sighting s JOIN _run r ON r.number = s.run WHERE finding = f.id ORDER BY started DESC LIMIT 1) AS last_run,
       (SELECT id FROM _run WHERE number = f.fixed_in) AS fixed_run,
       printf('%016x', f.case_id) AS case_id, json_extract(body, '$.case') AS case_line,
       json_extract(body, '$.output') AS output, json_extract(body, '$.invariant') AS invariant
FROM _finding f;
