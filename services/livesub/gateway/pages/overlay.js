// Shows the server's screens. It is on air, so faults go to the browser's log and never onto the page.

const RETRY_MS = 2000;
const RIGHT_TO_LEFT = /^(Arab|Hebr|Thaa|Syrc|Nkoo|Adlm)$/;
const query = new URLSearchParams(location.search);
const box = document.getElementById("screen");
const [session, lang] = ["session", "lang"].map((name) => query.get(name) ?? "");

function show(lines) {
  box.replaceChildren(...lines.map((textContent) => Object.assign(document.createElement("div"), { textContent })));
}

// An EventSource gives up at an HTTP error, such as that for a session which has not begun.
function connect() {
  const path = `v1/sessions/${encodeURIComponent(session)}/languages/${encodeURIComponent(lang)}/screens`;
  const source = new EventSource(`${path}?${query}`);
  source.onmessage = ({ data }) => show(JSON.parse(data).lines);
  source.onerror = () => {
    source.close();
    show([]);
    setTimeout(connect, RETRY_MS);
  };
}

if (session && lang) {
  for (const name of ["rows", "size"]) {
    if (Number(query.get(name)) > 0) box.style.setProperty(`--${name}`, Number(query.get(name)));
  }
  connect();
  document.documentElement.lang = lang;
  box.dir = RIGHT_TO_LEFT.test(new Intl.Locale(lang).maximize().script) ? "rtl" : "ltr";
} else {
  show(["Open this page as /overlay?session=ID&lang=de"]);
}
