-- Each worker or api that starts leaves a mark in the artifact store, and the next must find it.
create table artifact_marks (
    number bigint primary key,
    mark text not null,
    host text not null,  -- where it was left, for the message of a refusal
    place text not null,
    marked_at bigint not null
);
