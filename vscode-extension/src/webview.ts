/** The HTML that each of our tabs starts from. */

import { randomBytes } from "node:crypto";
import * as vscode from "vscode";

/** No text of the user's goes into this markup. The script builds the page, with text nodes. */
export function page(webview: vscode.Webview, title: string, script: vscode.Uri, style: vscode.Uri): string {
  const nonce = randomBytes(16).toString("hex");
  const policy = `default-src 'none'; script-src 'nonce-${nonce}'; style-src 'nonce-${nonce}'; base-uri 'none'; form-action 'none'`;
  return `<!DOCTYPE html>
<html lang="en">
  <head>
    <meta charset="utf-8">
    <meta http-equiv="Content-Security-Policy" content="${policy}">
    <title>${title}</title>
    <link rel="stylesheet" nonce="${nonce}" href="${webview.asWebviewUri(style).toString()}">
  </head>
  <body><script type="module" nonce="${nonce}" src="${webview.asWebviewUri(script).toString()}"></script></body>
</html>`;
}
