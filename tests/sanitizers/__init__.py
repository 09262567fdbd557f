"""What scripts/sanitize.sh needs, and races for the sanitizers to watch."""
