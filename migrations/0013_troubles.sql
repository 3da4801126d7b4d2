-- What keeps a member from working, as its /readyz gives it. Each heartbeat renews it.
ALTER TABLE settle.members ADD COLUMN trouble text;

-- A heartbeat must find room on its own page, since it is what tells of a full disk.
ALTER TABLE settle.members SET (fillfactor = 25);
