"""`make faults`: inject faults into real jobs at seeded random moments, and count what goes wrong.

The rounds form two training runs, one of them sharded. Each round resumes from what the one before
left, so a lost or half-written checkpoint shows as a repeated step, or as another loss.
"""
