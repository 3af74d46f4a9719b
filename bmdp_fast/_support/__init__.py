"""What every layer shares: argument checks, seeds, threads and optional imports."""
