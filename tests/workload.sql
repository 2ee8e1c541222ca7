-- Run on both Wakeline and PostgreSQL. The replies and the decoded changes must be the same.

-- Every type, at its edges.
CREATE TABLE kinds (
    id serial PRIMARY KEY, flag bool, small smallint, big bigint, amount numeric,
    label text DEFAULT 'none', raw bytea, at timestamptz, place pg_lsn
);
INSERT INTO kinds (flag, small, big, amount, label, raw, at, place) VALUES
    (true, -32768, 9223372036854775807, 1.50, 'it''s "é"', '\x00ff', '2024-02-29 23:30:00.25-02', '1/A0'),
    (false, 0, -1, -0.000001, E'back\\slash\nnew line', '', 'infinity', '0/0');
INSERT INTO kinds DEFAULT VALUES;
SELECT * FROM kinds ORDER BY id;

-- An update shows the old key only if it changed.
UPDATE kinds SET label = 'same key' WHERE id = 1;
UPDATE kinds SET id = 10 WHERE id = 2;
DELETE FROM kinds WHERE id = 3;

-- Names that need quotes, and a key of two columns that are not the first.
CREATE TABLE "Odd Name" ("select" text, b int, "A" int, PRIMARY KEY ("A", b));
INSERT INTO "Odd Name" VALUES ('x', 1, 2);
UPDATE "Odd Name" SET b = 3;
DELETE FROM "Odd Name";

-- A table without a key.
CREATE TABLE heap (n int, note text);
INSERT INTO heap SELECT g, repeat('ab', g) FROM generate_series(1, 3) g;
UPDATE heap SET note = NULL WHERE n = 1;
DELETE FROM heap WHERE n = 2;

-- Undone work never appears, and each row has the shape of its moment.
BEGIN;
INSERT INTO heap VALUES (4, 'before');
SAVEPOINT attempt;
ALTER TABLE heap DROP COLUMN n;
INSERT INTO heap VALUES ('undone');
ROLLBACK TO attempt;
ALTER TABLE heap ADD COLUMN extra bigint DEFAULT 7;
UPDATE heap SET note = 'after' WHERE n = 4;
ALTER TABLE heap RENAME TO renamed;
ALTER TABLE renamed DROP COLUMN note;
INSERT INTO renamed VALUES (5, 8);
COMMIT;
BEGIN;
DELETE FROM kinds;
ROLLBACK;
SELECT count(*), sum(extra), min(n), max(n) FROM renamed;

TRUNCATE renamed, "Odd Name";
TRUNCATE kinds RESTART IDENTITY;
INSERT INTO kinds (flag) VALUES (NULL);
DROP TABLE kinds;
