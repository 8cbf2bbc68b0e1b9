"""`make test-upstream`: DeepSpeed's and accelerate's own tests, on stock and under mylaunch."""
