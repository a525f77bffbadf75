"""`--ray`: the execute and judge stages on workers, with the run folder, quotas and budget in the driver."""
