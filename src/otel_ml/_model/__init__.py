"""What a trial is: its records, attempts and status, and what names mean. No I/O."""
