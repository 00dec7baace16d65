type: cron
config: {schedule: "30 2 * * *", timezone: Europe/Berlin}
agents: [reconcile]
