"""Writing hits: tables, runs, clips, plots and edit lists."""
