"""What a run tells its user: results, the log, and the files it leaves."""
