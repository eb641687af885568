CREATE TABLE models (
    id          TEXT PRIMARY KEY,
    name        TEXT NOT NULL UNIQUE,
    -- Relative to the models folder for a file that we made, and absolute for the user's own.
    path        TEXT NOT NULL,
    source      TEXT NOT NULL,
    facts       TEXT NOT NULL,  -- JSON: what the file's header says, and its fingerprint
    template    TEXT,           -- the user's replacement for the file's chat template
    created_at  REAL NOT NULL
);

CREATE TABLE adapters (
    id          TEXT PRIMARY KEY,
    name        TEXT NOT NULL UNIQUE,
    source      TEXT NOT NULL,
    model_id    TEXT REFERENCES models ON DELETE SET NULL,  -- the model it was added for
    digest      TEXT NOT NULL,  -- its current version
    created_at  REAL NOT NULL
);

CREATE TABLE adapter_versions (
    adapter_id  TEXT NOT NULL REFERENCES adapters ON DELETE CASCADE,
    digest      TEXT NOT NULL,  -- also the name of the folder that holds its files
    facts       TEXT NOT NULL,  -- JSON: base, rank and the shape of each module
    created_at  REAL NOT NULL,
    PRIMARY KEY (adapter_id, digest)
);

-- A conversation outlives its model and adapters, so it names them without foreign keys.
CREATE TABLE conversations (
    id          TEXT PRIMARY KEY,
    title       TEXT NOT NULL,
    voice       TEXT NOT NULL,  -- JSON: the library entries and strengths for the next reply
    leaf_id     TEXT,           -- the last message of the branch on show
    created_at  REAL NOT NULL,
    updated_at  REAL NOT NULL
);
CREATE INDEX conversations_by_time ON conversations (updated_at);

CREATE TABLE messages (
    number          INTEGER PRIMARY KEY,  -- a row number that VACUUM keeps, as FTS5 requires
    id              TEXT NOT NULL UNIQUE,
    conversation_id TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    parent_id       TEXT REFERENCES messages (id),
    role            TEXT NOT NULL,
    content         TEXT NOT NULL,  -- Markdown
    reasoning       TEXT NOT NULL DEFAULT '',
    details         TEXT,           -- JSON, for a reply: its voice, its ending and its speed
    created_at      REAL NOT NULL
);
CREATE INDEX messages_by_conversation ON messages (conversation_id);
CREATE INDEX messages_by_parent ON messages (parent_id);
