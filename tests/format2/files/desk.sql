CREATE TABLE accounts (name text PRIMARY KEY, credit integer NOT NULL);
CREATE TABLE grants (id text PRIMARY KEY, amount integer NOT NULL, at text NOT NULL);
INSERT INTO accounts VALUES ('ann', 10), ('bob', 0);
