-- What a service needs beyond grants.sql to forget people itself, through the API
-- or the Go call. Run it once, as an administrator. Without it, run `forget` as
-- settle_owner, the role that migrates.

-- An erasure changes the data of events and decisions, and can delete none.
GRANT UPDATE (data) ON settle.events TO settle_service;
GRANT UPDATE (body, body_digest, digest, detail) ON settle.journal TO settle_service;

-- It rebuilds read models in a schema of their own. The owner then takes the new
-- tables over, for which it must be a member of the role that made them.
DO $$ BEGIN EXECUTE format('GRANT CREATE ON DATABASE %I TO settle_service', current_database()); END $$;
GRANT settle_service TO settle_owner;
