-- JSON: its prompt format, system prompt and stop strings.
ALTER TABLE adapters ADD COLUMN manner TEXT NOT NULL DEFAULT '{}';
-- JSON: the checkpoint in use, and a stamp that shows when its source changes.
ALTER TABLE adapters ADD COLUMN origin TEXT NOT NULL DEFAULT '{}';

CREATE TABLE voices (
    id          TEXT PRIMARY KEY,
    name        TEXT NOT NULL UNIQUE,
    voice       TEXT NOT NULL,  -- JSON, as in conversations
    created_at  REAL NOT NULL
);
