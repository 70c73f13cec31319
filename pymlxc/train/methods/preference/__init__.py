"""Learning from replies that people preferred: DPO with its kin, and KTO."""
