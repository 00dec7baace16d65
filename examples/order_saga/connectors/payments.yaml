mode: inbound
config: {topic: shop.payments, auto_offset_reset: earliest}
agents: [order]
when: input.type == 'payment.confirmed'
event_id: payment_id
signal: {name: paid, key: order_id, keep_for: 86400}
