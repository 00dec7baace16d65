-- name: read_verdict_position
-- None if the copy has rested for so long that it may have missed a deletion.
select offsets from verdict_position where copied_at >= now_us() - 86400000000;
