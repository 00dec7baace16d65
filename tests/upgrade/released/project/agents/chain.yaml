name: chain
description: A sequence.
type: sequential
agents: [first, second]
