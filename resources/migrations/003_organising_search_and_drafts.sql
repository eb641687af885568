ALTER TABLE conversations ADD COLUMN pinned INTEGER NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN folder TEXT NOT NULL DEFAULT '';
-- What is deleted stays for a while, so that the deletion can be undone.
ALTER TABLE conversations ADD COLUMN deleted_at REAL;
CREATE INDEX conversations_by_place ON conversations (pinned, folder, updated_at)
    WHERE deleted_at IS NULL;
CREATE INDEX deleted_conversations ON conversations (deleted_at) WHERE deleted_at IS NOT NULL;

ALTER TABLE messages ADD COLUMN deleted_at REAL;
ALTER TABLE messages ADD COLUMN attachments TEXT;  -- JSON: the text that the model is given
-- How many messages stand before it, so that a branch's length is known without reading it.
ALTER TABLE messages ADD COLUMN depth INTEGER NOT NULL DEFAULT 0;
CREATE INDEX deleted_messages ON messages (deleted_at) WHERE deleted_at IS NOT NULL;
CREATE INDEX first_messages ON messages (conversation_id) WHERE parent_id IS NULL;

CREATE TEMP TABLE depths (id TEXT PRIMARY KEY, depth INTEGER);
WITH RECURSIVE tree (id, depth) AS (
    SELECT id, 0 FROM messages WHERE parent_id IS NULL
    UNION ALL
    SELECT messages.id, tree.depth + 1 FROM messages JOIN tree ON parent_id = tree.id
)
INSERT INTO depths SELECT * FROM tree;
UPDATE messages SET depth = (SELECT depth FROM depths WHERE depths.id = messages.id);
DROP TABLE depths;

CREATE TABLE prompts (
    message_id  TEXT PRIMARY KEY REFERENCES messages (id) ON DELETE CASCADE,
    text        BLOB NOT NULL  -- zlib: exactly what the model was given for this reply
);

CREATE TABLE drafts (
    conversation_id TEXT PRIMARY KEY,  -- empty for a chat that has not begun
    text            TEXT NOT NULL DEFAULT '',
    attachments     TEXT NOT NULL DEFAULT '[]',
    queued          TEXT NOT NULL DEFAULT '[]'  -- JSON: sent, and waiting for a reply to end
);
CREATE TRIGGER drafts_follow AFTER DELETE ON conversations BEGIN
    DELETE FROM drafts WHERE conversation_id = old.id;
END;

-- spaced() is ours, in app/database.py.
CREATE VIRTUAL TABLE message_words USING fts5 (text, tokenize = 'unicode61 remove_diacritics 2');
INSERT INTO message_words (rowid, text) SELECT number, spaced(content) FROM messages;
CREATE TRIGGER message_added AFTER INSERT ON messages BEGIN
    INSERT INTO message_words (rowid, text) VALUES (new.number, spaced(new.content));
END;
CREATE TRIGGER message_changed AFTER UPDATE OF content ON messages BEGIN
    UPDATE message_words SET text = spaced(new.content) WHERE rowid = new.number;
END;
CREATE TRIGGER message_removed AFTER DELETE ON messages BEGIN
    DELETE FROM message_words WHERE rowid = old.number;
END;

CREATE VIRTUAL TABLE title_words USING fts5 (
    text, conversation_id UNINDEXED, tokenize = 'unicode61 remove_diacritics 2'
);
INSERT INTO title_words SELECT spaced(title), id FROM conversations ORDER BY created_at;
CREATE TRIGGER title_added AFTER INSERT ON conversations BEGIN
    INSERT INTO title_words VALUES (spaced(new.title), new.id);
END;
CREATE TRIGGER title_changed AFTER UPDATE OF title ON conversations BEGIN
    UPDATE title_words SET text = spaced(new.title) WHERE conversation_id = new.id;
END;
CREATE TRIGGER title_removed AFTER DELETE ON conversations BEGIN
    DELETE FROM title_words WHERE conversation_id = old.id;
END;
