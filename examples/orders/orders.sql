CREATE TABLE orders (
    id bigint PRIMARY KEY,
    customer text NOT NULL,
    total numeric(18, 2) NOT NULL,
    ordered_at timestamptz NOT NULL DEFAULT now()
);

-- So that a delete carries the whole row, and not only its id.
ALTER TABLE orders REPLICA IDENTITY FULL;

INSERT INTO orders VALUES (1, 'ana', 19.90, '2025-01-31 09:30:00Z');
