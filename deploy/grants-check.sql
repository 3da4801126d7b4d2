-- What `consumer check` needs, for the namespace "settle" and the role
-- settle_check. Run it once, as the role that migrates, after the first migration.
--
-- The role can change nothing, but it reads every event and command.

GRANT USAGE ON SCHEMA settle TO settle_check;
GRANT SELECT ON ALL TABLES IN SCHEMA settle TO settle_check;

-- For later migrations.
ALTER DEFAULT PRIVILEGES IN SCHEMA settle GRANT SELECT ON TABLES TO settle_check;
