// Sends the microphone to a session.

import { openSocket, sessionPath } from "./api.js";
import { showProblem } from "./page.js";

const MAX_UNSENT_BYTES = 30 * 32000;
const LOW_PASS_HZ = 7200; // Higher sounds would alias at 16 kHz.

export class Microphone {
  sessionId = null;
  onlevel = () => {};

  // It is opened before the session, so that a refusal leaves no session behind.
  static async open() {
    if (!navigator.mediaDevices) throw new Error("Browsers allow the microphone only on HTTPS or localhost.");
    const microphone = new Microphone();
    try {
      microphone.stream = await navigator.mediaDevices.getUserMedia({ audio: true });
    } catch (error) {
      throw new Error(`The microphone cannot be opened: ${error.message}`);
    }
    microphone.context = new AudioContext();
    return microphone;
  }

  async sendTo(sessionId) {
    const { context, stream } = this;
    await context.audioWorklet.addModule("console/capture.js");
    const mono = { channelCount: 1, channelCountMode: "explicit", numberOfOutputs: 0 };
    const capture = new AudioWorkletNode(context, "capture", mono);
    const lowPass = () => new BiquadFilterNode(context, { frequency: LOW_PASS_HZ, Q: -3 });
    const socket = (this.socket = openSocket(`${sessionPath(sessionId)}/audio`));
    this.sessionId = sessionId;
    socket.onopen = () => context.createMediaStreamSource(stream).connect(lowPass()).connect(lowPass()).connect(capture);
    socket.onclose = ({ code, reason }) => this.close(code === 1000 ? "" : reason || "the connection was lost");
    stream.getTracks()[0].onended = () => this.close("it was disconnected");
    capture.port.onmessage = ({ data }) => {
      if (socket.bufferedAmount > MAX_UNSENT_BYTES) this.close("the connection is too slow");
      if (socket.readyState !== WebSocket.OPEN) return;
      socket.send(data);
      this.onlevel(Math.sqrt(Math.max(...data) / 32767));
    };
  }

  // This ends its session.
  close(problem = "") {
    if (!this.stream) return;
    for (const track of this.stream.getTracks()) track.stop();
    this.stream = this.sessionId = null;
    this.context.close();
    this.socket?.close(1000);
    if (problem) showProblem(`The microphone stopped: ${problem}.`);
  }
}
