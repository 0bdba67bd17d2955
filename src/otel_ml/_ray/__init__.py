"""Ray: its workers, its driver and its cluster. `integrations/ray` has the callbacks."""
