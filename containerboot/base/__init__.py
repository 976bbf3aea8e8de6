"""What every subject needs: errors, the log, facts and the converge loop, HTTP, files and the host."""
