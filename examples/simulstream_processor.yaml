# simulstream_inference --speech-processor-config simulstream_processor.yaml --wav-list-file wavs.txt
type: livesub.simulstream_processor.LivesubProcessor
to: de  # Any of livesub's settings can be set here.

# With these, the file is also the scorers' --eval-config. `spm` only specifies how tokens are joined.
detokenizer_type: simuleval
latency_unit: spm
