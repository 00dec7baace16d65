"""From an event to its place in a lane: keys, rules, router and scheduler."""
