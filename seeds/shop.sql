-- The shop example's database. Its customers are invented.
CREATE TABLE customers (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    email text NOT NULL UNIQUE
);

CREATE TABLE orders (
    id serial PRIMARY KEY,
    customer_id integer NOT NULL REFERENCES customers,
    total integer NOT NULL CHECK (total > 0),
    status text NOT NULL DEFAULT 'paid',
    placed_at timestamptz NOT NULL DEFAULT CURRENT_TIMESTAMP
);

CREATE TABLE refunds (
    id uuid PRIMARY KEY,
    order_id integer NOT NULL REFERENCES orders,
    amount integer NOT NULL CHECK (amount > 0),
    reason text NOT NULL,
    credit_note text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);

INSERT INTO customers (email) VALUES ('ann@example.com'), ('bo@example.com');

INSERT INTO orders (customer_id, total, status, placed_at) VALUES
    (1, 80, 'paid', '2026-04-20 10:00Z'),
    (2, 45, 'cancelled', '2026-04-22 16:30Z');
