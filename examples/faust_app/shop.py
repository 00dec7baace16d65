"""A Faust app that places three orders and prints Keylane's result for each."""

import faust

from keylane.settings import load_settings

settings = load_settings()

app = faust.App(
    f"shop-{settings.environment}",
    broker=[f"kafka://{server}" for server in settings.kafka_bootstrap_servers.split(",")],
    # Only with this does Faust read committed records. Without it, it also sees results of
    # transactions that were aborted, and so may see one run's result twice.
    processing_guarantee="exactly_once",
    topic_partitions=1,
    topic_disable_leader=True,
    web_enabled=False,
)


class Order(faust.Record, include_metadata=False):
    order_id: str
    quantity: int


orders = app.topic("faust-orders", key_type=str, value_type=Order, internal=True)
results = app.topic(settings.topic("results"), key_serializer="raw")


@app.task
async def place_orders():
    await orders.maybe_declare()
    for number in (1, 2, 3):
        order = Order(order_id=f"order-{number}", quantity=number)
        await orders.send(key=order.order_id, value=order)


@app.agent(results)
async def print_results(stream):
    async for result in stream:
        print(f"{result['status']} {result['output']}")


if __name__ == "__main__":
    app.main()
