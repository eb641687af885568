-- The file that lets it see images. Relative or absolute, as its path is.
ALTER TABLE models ADD COLUMN projector TEXT;
-- The hub's SHA-256 of a downloaded GGUF, by which it is known under any address.
ALTER TABLE models ADD COLUMN checksum TEXT;

-- Unlike a setting, this must outlive a damaged settings file. With no row, it is the usual folder.
CREATE TABLE models_folder (
    path        TEXT NOT NULL
);

-- What other programs' files were found to be, so that listing them again opens none.
CREATE TABLE headers (
    path        TEXT PRIMARY KEY,
    stamps      TEXT NOT NULL,
    facts       TEXT  -- JSON, as in models; NULL for a file that is no chat model
);
