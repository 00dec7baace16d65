"""The connections that a worker's runs share."""

import asyncio
import random

from keylane.store.migrate import migrate
from keylane.store.pool import Pool


def test_no_storm_of_cancels_leaves_it_without_connections(settings):
    """As when a worker loses its lease while hundreds of its runs are asking."""
    chance = random.Random(0)

    async def keep_asking(pool):
        while True:
            await pool.query("now")

    async def storms():
        pool = Pool(settings)
        for _ in range(60):
            askers = [asyncio.create_task(keep_asking(pool)) for _ in range(50)]
            await asyncio.sleep(chance.random() / 50)
            for asker in askers:
                asker.cancel()
                if chance.random() < 0.2:
                    await asyncio.sleep(0)
            await asyncio.gather(*askers, return_exceptions=True)
            assert await asyncio.wait_for(pool.query("now"), 20)
        await pool.close()

    migrate(settings)
    asyncio.run(storms())
