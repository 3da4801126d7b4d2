-- The least that consumers and relays need, for the namespace "settle" and the
-- role settle_service. Run it once, as the role that migrates, after the first
-- migration.
--
-- Give all of them the same role. A successor ends the transactions of a frozen
-- predecessor with pg_terminate_backend, which any role may do to its own.

CREATE SCHEMA IF NOT EXISTS settle_read;
GRANT USAGE ON SCHEMA settle, settle_read TO settle_service;
GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA settle, settle_read TO settle_service;
GRANT USAGE ON ALL SEQUENCES IN SCHEMA settle, settle_read TO settle_service;

-- The service can add to the history, and cannot change it.
REVOKE UPDATE, DELETE ON settle.events, settle.event_log, settle.journal FROM settle_service;
REVOKE INSERT, UPDATE, DELETE ON settle.schema_versions FROM settle_service;

-- For later migrations, and for read models, which are rebuilt in a schema of their own.
ALTER DEFAULT PRIVILEGES GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO settle_service;
ALTER DEFAULT PRIVILEGES GRANT USAGE ON SEQUENCES TO settle_service;
