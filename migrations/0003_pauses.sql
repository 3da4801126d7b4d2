-- The reactions and async read models that an operator has paused.
CREATE TABLE settle.paused_subscriptions (
    name      text PRIMARY KEY,
    paused_at timestamptz NOT NULL DEFAULT now(),
    paused_by text NOT NULL
);
