"""`make faults`: inject faults into real jobs at seeded random moments, and count what goes wrong.

The rounds form two training runs, one of them sharded: each resumes from what the one before left, so a lost or
half-written checkpoint shows as a repeated step, or as a loss that an undisturbed run did not have.
"""
