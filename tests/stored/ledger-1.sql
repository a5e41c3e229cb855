PRAGMA application_id = 1886153828;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE candidates (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            time TEXT NOT NULL,
            name TEXT NOT NULL,
            risk REAL NOT NULL,
            test TEXT NOT NULL,
            minimum_gain REAL NOT NULL,
            first_seed INTEGER NOT NULL,
            most_pairs INTEGER NOT NULL,
            verdict TEXT NOT NULL CHECK (verdict IN ('open', 'promoted', 'rejected', 'abandoned'))
        );
INSERT INTO "candidates" VALUES(1,'2027-01-07T21:58:31+00:00','first',0.05,'betting',0.0,2147483648,20,'promoted');
INSERT INTO "candidates" VALUES(2,'2027-01-07T21:58:31+00:00','second',0.016666666666666666,'fixed',0.01,2147483668,20,'open');
CREATE TABLE outcomes (
            seed INTEGER PRIMARY KEY,
            number INTEGER NOT NULL REFERENCES candidates,
            outcome REAL NOT NULL CHECK (outcome BETWEEN -1 AND 1)
        );
INSERT INTO "outcomes" VALUES(2147483648,1,0.9);
INSERT INTO "outcomes" VALUES(2147483649,1,0.9);
INSERT INTO "outcomes" VALUES(2147483650,1,0.9);
INSERT INTO "outcomes" VALUES(2147483651,1,0.9);
INSERT INTO "outcomes" VALUES(2147483652,1,0.9);
INSERT INTO "outcomes" VALUES(2147483653,1,0.9);
INSERT INTO "outcomes" VALUES(2147483654,1,0.9);
INSERT INTO "outcomes" VALUES(2147483655,1,0.9);
INSERT INTO "outcomes" VALUES(2147483656,1,0.9);
INSERT INTO "outcomes" VALUES(2147483668,2,0.5);
INSERT INTO "outcomes" VALUES(2147483669,2,-0.25);
CREATE TABLE terms (slot INTEGER PRIMARY KEY CHECK (slot = 1), risk REAL NOT NULL);
INSERT INTO "terms" VALUES(1,0.1);
CREATE INDEX outcomes_of_candidate ON outcomes (number);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('candidates',2);
COMMIT;
