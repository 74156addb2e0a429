// An AudioWorklet: posts its input as 16 kHz 16-bit samples, each the mean of the input that it spans.

const RATE = 16000;
const FRAME_SAMPLES = RATE / 10;

registerProcessor("capture", class extends AudioWorkletProcessor {
  frame = new Int16Array(FRAME_SAMPLES);
  filled = 0;
  sum = 0;
  spanned = 0;

  process([[samples = []]]) {
    const span = sampleRate / RATE;
    for (const sample of samples) {
      for (let left = 1; left > 0; ) {
        const needed = span - this.spanned;
        const share = Math.min(left, needed);
        this.sum += sample * share;
        this.spanned += share;
        left -= share;
        if (share === needed) this.emit(this.sum / span);
      }
    }
    return true;
  }

  emit(mean) {
    this.frame[this.filled++] = Math.max(-1, Math.min(1, mean)) * 32767;
    this.sum = this.spanned = 0;
    if (this.filled < FRAME_SAMPLES) return;
    this.port.postMessage(this.frame);
    this.filled = 0;
  }
});
