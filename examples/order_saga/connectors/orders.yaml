mode: inbound
config: {topic: shop.orders, auto_offset_reset: earliest}
agents: [order]
event_id: id
