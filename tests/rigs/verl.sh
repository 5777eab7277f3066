#!/bin/sh
# Makes .peers/verl: verl and this checkout, on top of .peers/torch. Safe to repeat.
# Its transformers is older than that of .peers/torch, and fails on the `kernels` there.
exec "$(dirname "$0")/trl.sh" verl verl==0.9.1 'transformers[kernels]'
