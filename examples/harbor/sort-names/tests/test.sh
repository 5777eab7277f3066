#!/bin/bash
reward=0
printf 'alder\nbirch\ncedar\n' | cmp - /app/sorted.txt && reward=1
echo $reward > /logs/verifier/reward.txt
