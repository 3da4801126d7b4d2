-- The console's sessions are signed cookies. A row here ends one before it expires.
CREATE TABLE settle.ended_sessions (
    id         text PRIMARY KEY,
    expires_at timestamptz NOT NULL
);
