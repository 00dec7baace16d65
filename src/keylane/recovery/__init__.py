"""`keylane recover`: one state out of whatever a restore or a loss has left in the two stores."""
