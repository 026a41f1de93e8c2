"""`make bench`, or `make bench ARGS="loop startup"`. ROUNDS=N sets the number of repeats."""

import sys

from benchmarks import chatting, costs, quality, races, streaming, sweeping

BENCHMARKS = {
    one.__name__: one
    for one in (
        races.loop,
        races.noisy_loop,
        races.cola,
        chatting.chat,
        chatting.lora_sweep,
        races.awd_lstm,
        races.lstm,
        races.seq2seq,
        races.shakespeare,
        races.ptb,
        races.adaptive,
        races.whole_runs,
        races.ddp,
        quality.housing,
        quality.tables,
        quality.fashion,
        costs.startup,
        costs.checkpoint,
        costs.frozen,
        costs.table,
        costs.kept,
        costs.locating,
        costs.recorder,
        costs.flat,
        costs.corpus_size,
        costs.runs,
        costs.growth,
        streaming.stream,
        streaming.stream_resume,
        sweeping.halving,
        sweeping.repeat,
        sweeping.report,
        sweeping.plots,
    )
}

if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"No benchmark is named {', '.join(unknown)}. Choose from: {' '.join(BENCHMARKS)}")
for name in sys.argv[1:] or BENCHMARKS:
    print(f"{name}. {BENCHMARKS[name].__doc__}", flush=True)
    BENCHMARKS[name]()
