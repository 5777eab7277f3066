#!/bin/sh
# Makes .peers/verl: verl and this checkout, on top of .peers/torch. Safe to repeat.
# verl imports the next four, but lists them only in extras that also bring GPU libraries.
# Its transformers is older than that of .peers/torch, and fails on the `kernels` there.
exec "$(dirname "$0")/trl.sh" verl verl==0.9.1 TransferQueue cachetools fastapi uvicorn 'transformers[kernels]'
