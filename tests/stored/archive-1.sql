PRAGMA application_id = 1886151026;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE changes (
        number INTEGER PRIMARY KEY,
        time TEXT NOT NULL,
        action TEXT NOT NULL CHECK (action IN ('add', 'revise', 'retract')),
        source TEXT NOT NULL,
        person TEXT,
        digest TEXT NOT NULL REFERENCES stretches
    );
INSERT INTO "changes" VALUES(1,'2027-01-05T21:54:27+00:00','add','first',NULL,'54a0883e925f2ce5c692904942d46cb5fa720e4e139b9ebbc6b043735d24190e');
INSERT INTO "changes" VALUES(2,'2027-01-05T21:54:27+00:00','add','second',NULL,'70b11d5168f1b72caba27624f292774893200073e190016bfe50b9c4d5d1da48');
INSERT INTO "changes" VALUES(3,'2027-01-05T21:54:27+00:00','revise','first','guest','54a0883e925f2ce5c692904942d46cb5fa720e4e139b9ebbc6b043735d24190e');
INSERT INTO "changes" VALUES(4,'2027-01-05T21:54:27+00:00','retract','second',NULL,'70b11d5168f1b72caba27624f292774893200073e190016bfe50b9c4d5d1da48');
CREATE TABLE compiled (slot INTEGER PRIMARY KEY CHECK (slot = 1), calibration TEXT NOT NULL);
CREATE TABLE stretches (digest TEXT PRIMARY KEY, steps INTEGER NOT NULL, play TEXT NOT NULL);
INSERT INTO "stretches" VALUES('54a0883e925f2ce5c692904942d46cb5fa720e4e139b9ebbc6b043735d24190e',10,'{"columns":{"aim":["1","0","1","1","1","0","1","0","0","1"],"match":["0","0","0","0","0","0","0","0","0","0"],"player":["p0","p0","p0","p0","p0","p0","p0","p0","p0","p0"],"rally":["0","0","0","0","0","1","1","1","1","1"],"reward":["0","0","0","0","0","0","0","0","0","0"],"shot":["lift","lift","lift","drop","drop","drop","smash","drop","lift","drop"],"step":["0","1","2","3","4","0","1","2","3","4"],"zone":["1","2","3","0","1","2","0","3","0","0"]},"opens":[true,false,false,false,false,true,false,false,false,false],"person":["p0","p0","p0","p0","p0","p0","p0","p0","p0","p0"]}');
INSERT INTO "stretches" VALUES('70b11d5168f1b72caba27624f292774893200073e190016bfe50b9c4d5d1da48',5,'{"columns":{"aim":["0","0","0","1","1"],"match":["1","1","1","1","1"],"player":["p1","p1","p1","p1","p1"],"rally":["1000","1000","1000","1000","1000"],"reward":["0","0","0","0","0"],"shot":["lift","lift","smash","drop","lift"],"step":["0","1","2","3","4"],"zone":["1","0","2","2","3"]},"opens":[true,false,false,false,false],"person":["p1","p1","p1","p1","p1"]}');
CREATE INDEX changes_of_source ON changes (source, number);
CREATE INDEX changes_of_stretch ON changes (digest);
COMMIT;
