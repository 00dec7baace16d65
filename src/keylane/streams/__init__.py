"""The transactional loop, its changelog tables, and topic set-up."""
